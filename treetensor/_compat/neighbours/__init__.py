"""The insides of tensordict and transformers, which are never imported."""
