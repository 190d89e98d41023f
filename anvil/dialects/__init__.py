"""Chat, Messages and Responses: requests, stream events and errors. No I/O."""
