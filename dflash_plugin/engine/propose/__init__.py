"""The end of a worker's step: from the accepted tokens to each request's next tree."""
