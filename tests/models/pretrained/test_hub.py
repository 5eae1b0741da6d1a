"""The real hub client, against a stand-in on loopback, and a real model from the cache."""

import math
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from torch.testing import assert_close

from gamrl_ray import LmTask, train
from tests.support.tiny_lm import plain_log_probs
from tests.support.toy import ROOT

PYTHIA, CACHE = "EleutherAI/pythia-14m", ROOT / ".venv/models"
ASK = """
import sys
from gamrl_ray import UserError
from gamrl_ray.models.pretrained.snapshots import Access, Snapshot
for name in sys.argv[1:]:
    try:
        Snapshot.find(name, None, Access())
    except UserError as error:
        print(error)
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        if "away" not in self.path:
            self.send_response(401 if "gated" in self.path else 404)
            self.send_header(
                "X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound"
            )
            self.end_headers()

    def log_message(self, *arguments):
        pass


def test_a_wrong_id_a_gated_model_and_no_network_each_get_one_line(tmp_path):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        own = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        names = "a/wrong", "a/gated", "a/away", "no such id"
        said = subprocess.check_output(
            [sys.executable, "-c", ASK, *names],
            env=os.environ | own | {"HF_HUB_OFFLINE": "0"},
            text=True,
        )
        server.shutdown()
    causes = "neither a folder", "is gated", "cannot be reached", "neither a folder"
    assert all(cause in line for cause, line in zip(causes, said.splitlines(), strict=True)), said


@pytest.mark.skipif(not CACHE.exists(), reason="make test downloads the model")
def test_pythia_has_its_own_log_probabilities_and_the_z_of_plain_counting(generator):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    task = LmTask(PYTHIA, 3, "He went", require="word:the", model_cache=CACHE)
    run, folder = train(task, size=1000), task.snapshots[PYTHIA].folder
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt, prior = tokenizer("He went").input_ids, run.stored.model("prior")
    batch, scores = prior.sample_scored(40, generator)
    with torch.no_grad():
        expected = plain_log_probs(model, prompt, batch.rows(), 3, tokenizer.eos_token_id)
    assert_close(scores, expected, atol=5e-3, rtol=0)
    assert run.score(batch.rows(), "prior") == pytest.approx(expected.tolist(), abs=5e-3)

    torch.manual_seed(0)
    plain = {"do_sample": True, "top_k": 0, "max_new_tokens": 3, "num_return_sequences": 150}
    outputs = [model.generate(torch.tensor([prompt]), **plain)[:, len(prompt) :] for _ in range(6)]
    texts = tokenizer.batch_decode(torch.cat(outputs))
    counted = sum("the" in text.split() for text in texts) / len(texts)
    error = math.hypot(math.sqrt((1 - counted) / counted / len(texts)), run.metrics["log_z_error"])
    assert run.metrics["log_z"] == pytest.approx(math.log(counted), abs=4 * error) and error < 0.1
