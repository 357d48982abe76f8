"""The Swagger UI page. test_fuzz_requests.py checks the server against its OpenAPI schema."""

import re


def test_the_docs_page_loads_no_external_resources(server):
    page = server.http.get("/docs", follow_redirects=True).text
    files = re.findall(r'(?:src|href)="([^"]+)"', page)
    assert files and all(server.http.get(f"/docs/{file}").status_code == 200 for file in files)
    assert not any("//" in file for file in files)
    settings = server.http.get("/docs/swagger-initializer.js").text
    assert '"/api-doc/openapi.json"' in settings and '"validatorUrl": "none"' in settings
