"""From a batch of trees to the tokens that the target accepts."""
