FROM python:3.15-slim

RUN useradd --uid 10001 --user-group --no-create-home sendledger \
    && install --directory --owner 10001 --group 10001 --mode 700 /var/lib/sendledger

WORKDIR /app
COPY requirements.txt ./
COPY wheels wheels
RUN pip install --no-cache-dir --requirement requirements.txt

COPY . .
# The configuration has its own directory, so that a mount can replace it.
COPY config/docker /etc/sendledger
RUN ln --symbolic --force /etc/sendledger/sendledger.toml sendledger.toml

# The volume holds SQLite's files. With PostgreSQL it holds the call journal, which is created under TMPDIR.
ENV TMPDIR=/var/lib/sendledger PYTHONUNBUFFERED=1
VOLUME /var/lib/sendledger
USER 10001:10001

# http.client ignores HTTP_PROXY, unlike urllib.
HEALTHCHECK --interval=15s --timeout=5s --start-period=60s CMD ["python", "-c", \
    "import http.client as h; c = h.HTTPConnection('127.0.0.1:8081'); c.request('GET', '/readyz'); \
    raise SystemExit(c.getresponse().status != 200)"]

# The exec form, because a shell would not forward SIGTERM and SIGHUP.
CMD ["sendledger", "run", "bot:messages", "--health-listen", "0.0.0.0:8081", "--log-format", "json"]
