from kubernetes.aio.config import incluster_config

from a5_operator.kube import login


async def test_in_a_pod_each_request_has_the_latest_token(tmp_path, monkeypatch):
    token, authority = tmp_path / "token", tmp_path / "ca.crt"
    token.write_text("first")
    authority.write_text("unread")
    monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(token))
    monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", str(authority))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "absent"))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "1")
    found = await login.find()
    assert await found.authorization() == "Bearer first"
    token.write_text("second\n")
    assert await found.authorization() == "Bearer second"
    token.unlink()
    assert await found.authorization() == "Bearer second"
