"""A prefill server, a decode server and a proxy before them, all on loopback."""

import json
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.request import ProxyHandler, build_opener

from tests.support.serving import free_port, serve


def nixl_side(target, speculative, role, *flags, **transfer):
    transfer = {"kv_connector": "NixlConnector", "kv_role": role} | transfer
    return serve(
        target,
        speculative,
        *("--kv-transfer-config", json.dumps(transfer), *flags),
        VLLM_NIXL_SIDE_CHANNEL_HOST="127.0.0.1",
        VLLM_NIXL_SIDE_CHANNEL_PORT=free_port(),
        VLLM_SSM_CONV_STATE_LAYOUT="DS",
        UCX_TLS="tcp",
        UCX_NET_DEVICES="lo",
    )


def mooncake_side(target, speculative, role, bootstrap_port):
    """Its engine's id is its role."""
    transfer = {
        "kv_connector": "MooncakeConnector",
        "kv_role": role,
        "engine_id": role,
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {"mooncake_protocol": "tcp"},
    }
    return serve(
        target,
        speculative,
        *("--kv-transfer-config", json.dumps(transfer)),
        VLLM_HOST_IP="127.0.0.1",
        VLLM_MOONCAKE_BOOTSTRAP_PORT=bootstrap_port,
        MC_FORCE_TCP="1",
        MC_TCP_BIND_ADDRESS="127.0.0.1",
    )


@contextmanager
def started(*servers):
    """Side by side."""
    with ExitStack() as stack:
        with ThreadPoolExecutor(len(servers)) as pool:
            starts = [pool.submit(stack.enter_context, server) for server in servers]
        yield [start.result() for start in starts]


def prefill(server, body):
    """Returns the `kv_transfer_params` for the decode side."""
    own = {"do_remote_decode": True, "transfer_id": uuid.uuid4().hex}
    reply = server.post("/v1/completions", body | {"max_tokens": 1, "kv_transfer_params": own})
    return own | reply["kv_transfer_params"]


class Proxy:
    """As vLLM's routers do, it sends each request to one side and then to the other."""

    def __init__(self, prefiller, decoder):
        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                body["kv_transfer_params"] = prefill(prefiller, body)
                reply = json.dumps(decoder.post(self.path, body)).encode()
                self.send_response(200)
                self.end_headers()
                self.wfile.write(reply)

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def post(self, path, body):
        url = f"http://127.0.0.1:{self._server.server_port}{path}"
        with build_opener(ProxyHandler({})).open(url, json.dumps(body).encode()) as reply:
            return json.load(reply)
