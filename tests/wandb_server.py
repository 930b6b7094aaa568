"""The part of wandb's API that logging and resuming a run use, as a handler for `hub_server.serve`."""

import gzip
import json

from tests.hub_server import Handler


class WandbHandler(Handler):
    """It keeps one run's rows in `server.posted`."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        answer = {}
        if self.path.endswith(("/graphql", "/file_stream")):
            request = json.loads(gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body)
            lines = request.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
            self.server.posted += map(json.loads, lines)
            answer = {"data": self.answer(request["query"])} if "query" in request else {}
        self.respond(200, json.dumps(answer).encode(), {"Content-Type": "application/json"})

    def answer(self, query):
        rows = self.server.posted
        project = {"id": "1", "name": "lerobot_like", "entity": {"id": "1", "name": "lab"}}
        run = {"id": "1", "name": "run", "displayName": "run", "config": "{}", "project": project}
        run |= {"historyLineCount": len(rows), "eventsLineCount": 0, "logLineCount": 0}
        if "upsertBucket" in query:
            return {"upsertBucket": {"bucket": run, "inserted": not rows}}
        if "historyTail" in query:
            tail = json.dumps([json.dumps(row) for row in rows[-1:]])
            run |= {"historyTail": tail, "eventsTail": "[]", "summaryMetrics": "{}", "wandbConfig": '{"t": 1}'}
            return {"model": project | {"bucket": run if rows else None}}
        if "createRunFiles" in query:
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}}
        viewer = {"id": "1", "entity": "lab", "username": "lab", "flags": "{}", "teams": {"edges": []}}
        return {"viewer": viewer, "serverInfo": {"features": []}}
