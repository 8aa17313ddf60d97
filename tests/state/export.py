"""Writes tiny decoders with random weights into a folder, as optimum exports the real ones. `make test` runs it."""

import sys
import tempfile
from pathlib import Path

import onnx
import torch
import transformers as tf
from optimum.exporters.onnx import onnx_export_from_model

TOKENS = {"vocab_size": 64, "bos_token_id": 0, "eos_token_id": 1}
GPT2 = {"n_embd": 16, "n_head": 2, "n_layer": 2, "n_positions": 160, "initializer_range": 0.3}
LLAMA = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "initializer_range": 0.3}
T5 = {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}

torch.manual_seed(0)
for name, model in {
    "gpt2": tf.GPT2LMHeadModel(tf.GPT2Config(**GPT2, **TOKENS)),
    "llama": tf.LlamaForCausalLM(tf.LlamaConfig(**LLAMA, **TOKENS, num_attention_heads=4, num_key_value_heads=2)),
    "t5": tf.T5ForConditionalGeneration(tf.T5Config(**T5, **TOKENS, tie_word_embeddings=False)),
}.items():
    task, file = ("text2text", "decoder_model_merged.onnx") if name == "t5" else ("text", "model.onnx")
    with tempfile.TemporaryDirectory() as folder:
        onnx_export_from_model(model.eval(), folder, task=f"{task}-generation-with-past", do_validation=False)
        onnx.save(onnx.load(Path(folder, file)), Path(sys.argv[1], f"{name}.onnx"))
