"""The dashboard: a static page, a websocket that keeps it current, and the sampler behind both."""
