"""RoBERTa and XLM-RoBERTa: BERT whose positions start after the padding token's id."""

from ropeway.compute.program import Program
from ropeway.models.checkpoint.folder import Checkpoint
from ropeway.models.families.encoder import Encoder


def build(checkpoint: Checkpoint) -> Program:
    is_english = checkpoint.config.fields["model_type"] == "roberta"
    encoder = Encoder(checkpoint, "roberta.", {"vocab_size": 50265 if is_english else 30522})
    encoder.embed(encoder.config.size("pad_token_id", 1, minimum=0) + 1)
    encoder.bert_layers()
    return encoder.finish()
