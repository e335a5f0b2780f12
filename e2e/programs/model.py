"""Loads a staged sentence embedding model, and checks that it works. Argument: its folder."""

import sys

from sentence_transformers import SentenceTransformer

model = SentenceTransformer(sys.argv[1])
vectors = model.encode(
    ["A cat sat on the mat.", "A kitten rested on the rug.", "The disk has failed."]
)
assert vectors.shape == (3, 384)
near, far = model.similarity(vectors[:1], vectors[1:])[0].tolist()
print(f"similar sentences score {near:.2f}, and unrelated ones {far:.2f}")
assert near > far + 0.3
