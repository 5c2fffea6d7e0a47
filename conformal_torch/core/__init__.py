"""What every method and front end shares: scores, regions, predictors, checks of inputs, and stored state."""
