"""A stand-in for W&B on loopback, with just enough of its API for the real client."""

import gzip
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "0123456789abcdef" * 2 + "01234567"
PAGE = 7


class RefusalError(Exception):
    """An HTTP status and a message."""


class WandbServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs, self.files, self.views = {}, {}, []
        self.deleted = set()
        # A request is refused if its path holds one of these.
        self.forbidden = []
        # The first upload of a file gets this status, if there is one.
        self.first_upload_status = None
        self.bodies = []
        self.answering = threading.Event()
        self.answering.set()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, request, client_address):
        """A client that was killed is no news."""

    def delete(self, name):
        del self.runs[name]
        self.deleted.add(name)

    def stream(self, name, message):
        if name not in self.runs:
            raise RefusalError(404, "run not found")
        run, files = self.runs[name], message.get("files", {})
        for line in files.get("wandb-summary.json", {}).get("content", []):
            run["summaryMetrics"] = line
        if chunk := files.get("wandb-history.jsonl"):
            # The client says where its lines go, so a request that is repeated adds nothing.
            start, lines = chunk["offset"], chunk["content"]
            run["history"][start : start + len(lines)] = map(json.loads, lines)
            run["historyLineCount"] = len(run["history"])
        return {}

    def graphql(self, operation, variables):
        if operation == "UpsertBucket":
            return {"upsertBucket": {"bucket": self._upsert(variables), "inserted": True}}
        if operation == "CreateRunFiles":
            place = f"{self.url}/upload/{variables['run']}"
            files = [{"name": x, "uploadUrl": f"{place}/{x}"} for x in variables["files"]]
            self.runs[variables["run"]]["files"] += variables["files"]
            return {"createRunFiles": {"runID": "", "uploadHeaders": [], "files": files}}
        if operation == "Runs":
            # A project comes to be with its first run.
            return {"project": self._page(variables) if self.runs or self.deleted else None}
        if operation == "RunFiles":
            return {"project": {"run": self._files(variables["name"])}}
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
        if name in self.deleted:
            raise RefusalError(409, f"run {name} was previously created and deleted")
        project = {"id": "1", "name": "project", "entity": {"id": "1", "name": "team"}}
        blank = {"config": "{}", "summaryMetrics": "{}", "history": [], "state": "finished"}
        blank |= {"historyLineCount": 0, "files": []}
        run = self.runs.setdefault(name, blank | {"id": name, "name": name, "project": project})
        given = ("config", "summaryMetrics", "groupName", "displayName", "jobType")
        run |= {key: variables[key] for key in given if variables.get(key)}
        return run

    def _resumed(self, name):
        if name not in self.runs:
            return None
        run, empty = self.runs[name], {"logLineCount": 0, "eventsLineCount": 0, "eventsTail": "[]"}
        tail = json.dumps([json.dumps(line) for line in run["history"][-1:]])
        return run | empty | {"historyTail": tail, "wandbConfig": '{"t": 1}'}

    def _files(self, name):
        """A file is listed once it is announced, with no size until it arrives."""
        sizes = {
            x: len(self.files.get(f"/upload/{name}/{x}", "")) for x in self.runs[name]["files"]
        }
        edges = [{"node": {"name": x, "sizeBytes": n}, "cursor": x} for x, n in sizes.items()]
        return {"fileCount": len(edges), "files": {"edges": edges, "pageInfo": {}}}

    def _page(self, variables):
        start, runs = int(variables.get("cursor") or 0), list(self.runs.values())
        for key, value in json.loads(variables["filters"]).items():
            name = key.removeprefix("config.")
            runs = [x for x in runs if json.loads(x["config"]).get(name) == {"value": value}]
        page = enumerate(runs[start : start + PAGE], start + 1)
        edges = [{"node": run, "cursor": str(after)} for after, run in page]
        more = {"endCursor": str(start + PAGE), "hasNextPage": start + PAGE < len(runs)}
        return {"runCount": len(runs), "runs": {"edges": edges, "pageInfo": more}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.bodies.append(body := self._body())
        try:
            if any(part in self.path for part in self.server.forbidden):
                raise RefusalError(403, f"no seat is left\nfor the key {KEY}")
            self._answer(200, self._serve(body))
        except RefusalError as refusal:
            status, message = refusal.args
            self._answer(status, {"errors": [{"message": message}]})

    do_PUT = do_POST

    def _serve(self, body):
        if self.command == "PUT":
            status, self.server.first_upload_status = self.server.first_upload_status, None
            if status:
                raise RefusalError(status, "slow down")
            self.server.files[self.path] = body
            return {}
        message = json.loads(body)
        if self.path.endswith("file_stream"):
            return self.server.stream(self.path.split("/")[-2], message)
        operation = re.search(r"(?:query|mutation)\s*(\w*)", message["query"])[1]
        return {"data": self.server.graphql(operation, message.get("variables"))}

    def _body(self):
        self.server.answering.wait()
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        return gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body

    def _answer(self, status, content):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass
