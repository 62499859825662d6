"""Label-free training: face sets, initial embeddings, mined training lists and whitening."""
