"""An EC2 endpoint on loopback that refuses every launch, which moto never does."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs

import requests

MESSAGES = {
    "VcpuLimitExceeded": "You have requested more vCPU capacity than your current vCPU limit of 0 allows.",
    "MaxSpotInstanceCountExceeded": "Max spot instance count exceeded",
    "InsufficientInstanceCapacity": "We currently do not have sufficient g5.2xlarge capacity in the "
    "Availability Zone you requested (us-west-2a).",
    "Unsupported": "Your requested instance type (g5.2xlarge) is not supported in your requested "
    "Availability Zone (us-west-2b).",
    "UnauthorizedOperation": "You are not authorized to perform this operation.",
    "InvalidAMIID.NotFound": "The image id '[ami-1]' does not exist",
    "RequestLimitExceeded": "Request limit exceeded.",
    "UnfulfillableCapacity": "Unable to fulfill capacity due to your request configuration.",
    "InternalError": "An internal error has occurred",
}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        ec2, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        query = parse_qs(body.decode())
        if query["Action"] == ["RunInstances"]:
            zone = ec2.subnets.index(query["SubnetId"][0])
            code = ec2.codes[zone % len(ec2.codes)]
            error = f"<Error><Code>{code}</Code><Message>{MESSAGES[code]}</Message></Error>"
            status = 500 if code.startswith(("Insufficient", "Internal")) else 400
            content = f"<Response><Errors>{error}</Errors></Response>".encode()
        else:
            answer = requests.post(ec2.moto, body, headers=dict(self.headers), timeout=60)
            status, content = answer.status_code, answer.content
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextmanager
def refusing_ec2(subnets, moto=None):
    """Its `codes` are the errors that it gives, one for each subnet in turn. Other requests go to `moto`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as ec2:
        ec2.subnets, ec2.moto, ec2.url = subnets, moto, f"http://127.0.0.1:{ec2.server_port}"
        threading.Thread(target=ec2.serve_forever, args=[0.01], daemon=True).start()
        yield ec2
        ec2.shutdown()
