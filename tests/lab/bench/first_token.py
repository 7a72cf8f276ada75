"""Prints the time of a server's first token. One clock serves every launcher, so none is judged by its own word."""

import json
import time
from http.client import HTTPConnection, HTTPException

if __name__ == "__main__":
    # It names no model, since each launcher has its own name for it.
    body = json.dumps({"prompt": "Hello", "max_tokens": 1})
    deadline = time.monotonic() + 900
    while time.monotonic() < deadline:
        try:
            connection = HTTPConnection("spark-a", 8000, timeout=300)
            connection.request("POST", "/v1/completions", body, {"content-type": "application/json"})
            if connection.getresponse().status == 200:
                print(time.time())
                break
        except (OSError, HTTPException):
            pass
        time.sleep(0.05)
