"""HTTP/1.1 server and client protocols, SSE framing and backpressure, independent of model APIs."""
