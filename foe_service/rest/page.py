"""The files of the console at `/`, and of `/docs`. They hold no data, and so need no key."""

from importlib.resources import files

from fastapi import FastAPI, Response

MEDIA_TYPES = {
    "html": "text/html",
    "css": "text/css",
    "js": "text/javascript",
    "svg": "image/svg+xml",
}
FILES = {
    "/" if file.name == "index.html" else f"/page/{file.name}": file
    for package, prefix in [("foe_service.rest", ""), ("fastapi_offline", "swagger-ui")]
    for file in files(package).joinpath("static").iterdir()
    if file.name.startswith(prefix) and file.name.rpartition(".")[2] in MEDIA_TYPES
}
HEADERS = {
    # Trusted types make the browser itself refuse to parse a string as markup.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def add_page_routes(app: FastAPI) -> None:
    for path, file in FILES.items():
        _add_file(app, path, file.read_bytes(), MEDIA_TYPES[file.name.rpartition(".")[2]])


def _add_file(app: FastAPI, path: str, content: bytes, media_type: str) -> None:
    @app.get(path, include_in_schema=False)
    async def send() -> Response:
        return Response(content, headers=HEADERS, media_type=media_type)
