"""What a model's structure proves about its layers. Nothing here runs the model."""
