"""Inference with constant weights: layers are fused into operations whose weights are prepacked once."""
