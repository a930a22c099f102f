"""Several ranks on one video: their process groups, and Ulysses, expert and VAE parallelism."""
