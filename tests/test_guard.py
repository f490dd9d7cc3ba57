import subprocess
import sys


def test_a_process_that_reaches_out_is_refused_and_recorded(connections):
    # The event is raised by hand, so nothing is sent even if the guard is broken.
    code = "import sys; sys.audit('socket.getaddrinfo', 'example.invalid', 443, 0, 0, 0)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "tests may not reach example.invalid" in result.stderr
    assert connections.read_text().startswith("example.invalid from")
    connections.unlink()
