"""Training: recipes, the dataloader, losses, the training loop and its resumable state."""
