"""Package data: the bundled compact model and its model card."""
