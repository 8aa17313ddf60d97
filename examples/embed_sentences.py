"""Embed sentences with all-MiniLM-L6-v2, and print each beside its nearest neighbour.

Needs `huggingface_hub` and `tokenizers`. The first run downloads the model (90 MB).
"""

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import headrace as hr

MODEL = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "A cat is asleep on the sofa.",
    "The central bank raised interest rates.",
    "How do I reset my password?",
    "A kitten naps on the couch.",
    "Borrowing money has become more expensive.",
    "I cannot log in to my account.",
]

tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
if hasattr(tokenizer, "compile"):  # tokenizers 1.0 and later
    tokenizer = tokenizer.compile()
tokens = tokenizer.encode_batch(SENTENCES)  # this tokenizer pads every sentence to 128
mask = np.array([t.attention_mask for t in tokens], np.int64)
mask = mask[:, : mask.sum(axis=1).max()]
ids = np.array([t.ids[: mask.shape[1]] for t in tokens], np.int64)

# Any batch and length is padded up to one of these shapes, so a few graphs serve all requests.
buckets = {"batch_size": [1, 8, 32], "sequence_length": [16, 64, 128]}
with hr.Session(hf_hub_download(MODEL, "onnx/model.onnx"), buckets=buckets) as session:
    outputs = session.run({"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})

vectors = (outputs["last_hidden_state"] * mask[..., None]).sum(axis=1) / mask.sum(axis=1, keepdims=True)
vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
similarity = vectors @ vectors.T
np.fill_diagonal(similarity, -1)
for sentence, scores in zip(SENTENCES, similarity, strict=True):
    print(f"{scores.max():.2f}  {sentence} -> {SENTENCES[scores.argmax()]}")
