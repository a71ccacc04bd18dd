"""AMD GPUs: what each is like, and building code for them."""
