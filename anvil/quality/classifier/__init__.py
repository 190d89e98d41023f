"""The classifier that infers a request's work class from the text that the user wrote."""
