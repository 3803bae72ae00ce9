"""Runs each block of Python in the manual and the README."""

import asyncio
import os
import re
import subprocess
import sys
import threading
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import fencelock
import psycopg
import pytest
import redis
from support import PATIENCE

ROOT = Path(__file__).parents[2]
PAGES = "".join((ROOT / page).read_text() for page in ("README.md", "docs/python.md"))
BLOCKS = re.findall(r"^```python\n(.*?)^```", PAGES, re.MULTILINE | re.DOTALL)
# A block that starts with the name of a file has a test of its own.
FILES = {block.split()[1]: block for block in BLOCKS if re.match(r"# \w+\.py\n", block)}
SNIPPETS = [block for block in BLOCKS if block not in FILES.values()]


@pytest.mark.parametrize("snippet", SNIPPETS, ids=range(len(SNIPPETS)))
def test_each_snippet_runs(snippet, serve, url, locks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with psycopg.connect(serve("postgres"), autocommit=True) as connection:
        connection.execute("CREATE TABLE stock AS SELECT 42 AS id, 100 AS units")
        names = {
            "asyncio": asyncio,
            "build_report": lambda _: asyncio.sleep(0),
            "connection": connection,
            "fencelock": fencelock,
            "locks": locks,
            "redis": redis.from_url(serve("redis")),
            "suppress": suppress,
            "threading": threading,
            "timedelta": timedelta,
        }
        exec(snippet.replace("redis://cache.internal", url), names)


def test_the_celery_task_runs_in_forked_workers(serve, url, script, tmp_path, monkeypatch):
    assert FILES.keys() == {"tasks.py", "views.py"}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BROKER_URL", serve("redis") + "/1")
    monkeypatch.setenv("FENCELOCK_STORE", url)
    (tmp_path / "tasks.py").write_text(FILES["tasks.py"])
    script(
        """
        from tasks import app
        options = ["--concurrency=2", "--without-mingle", "--without-gossip", "--logfile=log"]
        app.worker_main(["--quiet", "worker", *options])
        """
    )
    sender = script(
        f"""
        from tasks import rebuild_index
        results = [rebuild_index.delay("north") for _ in range(8)]
        print(len({{result.get(timeout={2 * PATIENCE}) for result in results}}))
        """
    )
    assert sender.finish() == "8"


def test_the_django_view_sells_each_unit_once(serve, url, script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop/views.py").write_text(FILES["views.py"])
    (tmp_path / "shop/models.py").write_text(
        "from django.db import models\nclass Stock(models.Model): units = models.IntegerField()"
    )
    shop = script(
        """
        import django, drivers
        from concurrent.futures import ThreadPoolExecutor
        from types import SimpleNamespace
        from django.conf import settings
        from django.db import connection
        from django.test import RequestFactory

        settings.configure(
            FENCELOCK_STORE=sys.argv[1],
            DATABASES={"default": drivers.django_settings(sys.argv[2])},
            INSTALLED_APPS=["shop"],
        )
        django.setup()
        from shop.views import Stock, sell

        with connection.schema_editor() as editor:
            editor.create_model(Stock)
        Stock.objects.create(pk=42, units=5)

        def buy(key):
            request = RequestFactory().post("/sell/42", headers={"Idempotency-Key": str(key)})
            request.user = SimpleNamespace(pk=1)
            while (response := sell(request, 42)).status_code == 503:
                pass
            return response.content

        with ThreadPoolExecutor(4) as threads:
            answers, retries = (list(threads.map(buy, range(8))) for _ in range(2))
        print(answers.count(b"sold"), answers.count(b"sold out"), answers == retries)
        """,
        url,
        serve("postgres"),
    )
    assert shop.finish() == "5 3 True"


def test_the_stubs_describe_the_native_module(tmp_path):
    (tmp_path / "allowed").write_text("fencelock._native.__all__")
    stubtest = [sys.executable, "-m", "mypy.stubtest", "fencelock._native", "--allowlist=allowed"]
    environment = {**os.environ, "MYPYPATH": str(ROOT / "python")}
    subprocess.run(stubtest, cwd=tmp_path, env=environment, check=True)
