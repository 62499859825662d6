"""The stages of `faceverify fit`."""
