# Twelve model-written, model-labelled questions. Run from the repository's root.
task: everyday_facts
dataset_path: json
dataset_kwargs:
  data_files:
    test: examples/evaluation/questions.jsonl
test_split: test
output_type: multiple_choice
description: "Answer each question about everyday facts in a few words.\n\n"
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_choice: choices
doc_to_target: answer
metric_list:
  - metric: acc
