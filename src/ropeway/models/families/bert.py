"""BERT, and the many embedders and cross-encoders in its layout: MiniLM, E5, BGE and GTE."""

from ropeway.compute.program import Program
from ropeway.models.checkpoint.folder import Checkpoint
from ropeway.models.families.encoder import Encoder


def build(checkpoint: Checkpoint) -> Program:
    encoder = Encoder(checkpoint, "bert.", {"vocab_size": 30522})
    encoder.embed()
    encoder.bert_layers()
    return encoder.finish(f"{encoder.prefix}pooler.dense", "classifier")
