"""How well a top-k saliency survives perturbation."""
