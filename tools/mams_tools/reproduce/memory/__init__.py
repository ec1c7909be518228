"""The GPU memory that a paper-size run needs: counts of its parameters and activations, and an estimate from them."""
