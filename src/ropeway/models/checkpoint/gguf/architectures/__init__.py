"""For each family, how llama.cpp names its settings and tensors, and what it does to them."""
