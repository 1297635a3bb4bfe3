"""A quick test of whether a tracker's service can be reached."""

import ssl
import time
import urllib.error
import urllib.request
from concurrent.futures import Future
from http.client import HTTPException
from threading import Thread

_TIMEOUT_SECONDS = 5
# After a failure, the runs of a sweep in the same process do not each wait for the timeout.
_RETRY_INTERVAL_SECONDS = 300

_failure_times: dict[str, float] = {}


def is_reachable(url: str, proxies: dict[str, str]) -> bool:
    """Return whether a server at `url` answers an anonymous request within five seconds.

    Args:
        url: The address of the service.
        proxies: The proxy for each URL scheme, in addition to those of the environment.
    """
    failure_time = _failure_times.get(url)
    if failure_time is not None and time.monotonic() < failure_time + _RETRY_INTERVAL_SECONDS:
        return False
    # A socket's timeout does not cover the DNS lookup, so the request runs in a daemon thread.
    response: Future[bool] = Future()
    thread = Thread(target=lambda: response.set_result(_send_request(url, proxies)), daemon=True)
    thread.start()
    thread.join(_TIMEOUT_SECONDS)
    if response.done() and response.result():
        return True
    _failure_times[url] = time.monotonic()
    return False


def _send_request(url: str, proxies: dict[str, str]) -> bool:
    """Send a HEAD request, and return whether there was any answer."""
    proxy_handler = urllib.request.ProxyHandler(urllib.request.getproxies() | proxies)
    request = urllib.request.Request(url, method="HEAD")
    try:
        urllib.request.build_opener(proxy_handler).open(request, timeout=_TIMEOUT_SECONDS).close()
    except urllib.error.HTTPError as error:
        error.close()
    except urllib.error.URLError as error:
        # The service's own client may trust certificates that Python does not.
        return isinstance(error.reason, ssl.SSLCertVerificationError)
    except OSError, HTTPException:
        return False
    return True
