"""make for diffusion inference engines."""
