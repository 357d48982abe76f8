from lorabay.cli import app

app(prog_name="lorabay")
