"""LitServe with batching around `transformers.pipeline`, behind the route of `foe worker`."""

import argparse

import litserve
import transformers


class Classify(litserve.LitAPI):
    """The pipeline as a LitServe API."""

    def setup(self, device: str) -> None:
        self.pipeline = transformers.pipeline("text-classification", self.source, device=device)

    def decode_request(self, request: dict) -> str:
        return request["inputs"][0]

    def predict(self, texts: list[str]) -> list[dict]:
        return self.pipeline(texts, batch_size=len(texts))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("batch_size", type=int)
    parser.add_argument("--port", type=int)
    args = parser.parse_args()
    api = Classify(max_batch_size=args.batch_size, batch_timeout=0.005, api_path="/v1/ask")
    api.source = args.model
    server = litserve.LitServer(api, devices=1, timeout=120, healthcheck_path="/readyz")
    server.run("127.0.0.1", args.port, log_level="warning", generate_client_file=False)
