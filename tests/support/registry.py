"""The two calls of a Schema Registry that a writer and a reader need, after Confluent's API reference."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Registry:
    """`faults` are the statuses of the next replies."""

    def __init__(self):
        self.schemas, self.subjects, self.faults, self.logins = [], set(), [], set()
        registry = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                schema = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["schema"]
                registry.logins.add(self.headers["Authorization"])
                if registry.faults:
                    return self.reply(status := registry.faults.pop(0), error_code=status, message="not this time")
                registry.subjects.add(re.fullmatch("/subjects/(.+)/versions", self.path)[1])
                registry.schemas += [schema] * (schema not in registry.schemas)
                return self.reply(200, id=100_001 + registry.schemas.index(schema))

            def do_GET(self):
                if wanted := re.match(r"/schemas/ids/(\d+)", self.path):
                    return self.reply(200, schema=registry.schemas[int(wanted[1]) - 100_001])
                return self.reply(404, error_code=404, message="HTTP 404 Not Found")

            def reply(self, status, **body):
                self.send_response(status)
                self.send_header("Content-Type", "application/vnd.schemaregistry.v1+json")
                self.end_headers()
                self.wfile.write(json.dumps(body).encode())

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.05]).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
