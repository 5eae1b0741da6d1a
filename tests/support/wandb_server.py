"""A stand-in for W&B on loopback, with just enough of its API for the real client."""

import gzip
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "0123456789abcdef" * 2 + "01234567"
PAGE = 7


class WandbServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs, self.files, self.views = {}, {}, []
        self.answering = threading.Event()
        self.answering.set()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, request, client_address):
        """A client that was killed is no news."""

    def stream(self, name, message):
        run, files = self.runs[name], message.get("files", {})
        for line in files.get("wandb-summary.json", {}).get("content", []):
            run["summaryMetrics"] = line
        run["history"] += map(json.loads, files.get("wandb-history.jsonl", {}).get("content", []))
        return {}

    def graphql(self, operation, variables):
        if operation == "UpsertBucket":
            return {"upsertBucket": {"bucket": self._upsert(variables), "inserted": True}}
        if operation == "CreateRunFiles":
            place = f"{self.url}/upload/{variables['run']}"
            files = [{"name": x, "uploadUrl": f"{place}/{x}"} for x in variables["files"]]
            return {"createRunFiles": {"runID": "", "uploadHeaders": [], "files": files}}
        if operation == "Runs":
            return {"project": self._page(int(variables.get("cursor") or 0))}
        if operation == "RunResumeStatus":
            return {"model": {"id": "1", "name": "p", "bucket": self._resumed(variables["name"])}}
        if operation == "UpsertView2":
            self.views.append(json.loads(variables["spec"]))
            return {"upsertView": {"view": {"id": "1", "name": variables["name"]}}}
        viewer = {"id": "1", "entity": "team", "username": "user", "name": "user", "flags": "{}"}
        return {
            "viewer": viewer | {"teams": {"edges": []}},
            "serverInfo": {"features": []},
            "project": {"id": "1", "internalId": "1", "name": "project"},
        }

    def _upsert(self, variables):
        name = variables.get("name") or variables["id"]
        project = {"id": "1", "name": "project", "entity": {"id": "1", "name": "team"}}
        blank = {"config": "{}", "summaryMetrics": "{}", "history": [], "state": "finished"}
        run = self.runs.setdefault(name, blank | {"id": name, "name": name, "project": project})
        given = ("config", "summaryMetrics", "groupName", "displayName", "jobType")
        run |= {key: variables[key] for key in given if variables.get(key)}
        return run

    def _resumed(self, name):
        if name not in self.runs:
            return None
        run, empty = self.runs[name], {"logLineCount": 0, "eventsLineCount": 0, "eventsTail": "[]"}
        tail = json.dumps([json.dumps(line) for line in run["history"][-1:]])
        lines = {"historyLineCount": len(run["history"]), "historyTail": tail}
        return run | empty | lines | {"wandbConfig": '{"t": 1}'}

    def _page(self, start):
        runs = list(self.runs.values())
        page = enumerate(runs[start : start + PAGE], start + 1)
        edges = [{"node": run, "cursor": str(after)} for after, run in page]
        more = {"endCursor": str(start + PAGE), "hasNextPage": start + PAGE < len(runs)}
        return {"runCount": len(runs), "runs": {"edges": edges, "pageInfo": more}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        message = json.loads(self._body())
        if self.path.endswith("file_stream"):
            return self._answer(self.server.stream(self.path.split("/")[-2], message))
        operation = re.search(r"(?:query|mutation)\s*(\w*)", message["query"])[1]
        return self._answer({"data": self.server.graphql(operation, message.get("variables"))})

    def do_PUT(self):
        self.server.files[self.path] = self._body()
        self._answer({})

    def _body(self):
        self.server.answering.wait()
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        return gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body

    def _answer(self, content):
        body = json.dumps(content).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass
