# The gateway alone. `anvil deploy` writes a Compose file that builds it and runs engines beside it.
FROM python:3.15-slim-trixie AS build
COPY . /source
RUN python -m venv /opt/anvil && /opt/anvil/bin/pip install --no-cache-dir '/source[valkey]'

FROM python:3.15-slim-trixie
RUN useradd --system --uid 10001 --create-home --home-dir /var/lib/anvil anvil
COPY --from=build /opt/anvil /opt/anvil
ENV PATH=/opt/anvil/bin:$PATH ANVIL_CONFIG=/etc/anvil/anvil.toml PYTHONUNBUFFERED=1
# Twisted cannot write its plugin cache once its directory belongs to another user.
RUN twistd --help > /dev/null
USER anvil
WORKDIR /var/lib/anvil
EXPOSE 26845
CMD ["twistd", "--nodaemon", "--pidfile=", "anvil", "-c", "/etc/anvil/anvil.toml"]
