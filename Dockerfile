# The built-in engine on a CPU. See docs/guides/production.md.
FROM python:3.12 AS build
COPY . /source
RUN python -m venv /opt/berth && BERTH_REQUIRE_KERNELS=1 /opt/berth/bin/pip install --no-cache-dir /source

FROM python:3.12-slim
COPY --from=build /opt/berth /opt/berth
RUN useradd --create-home berth && install --directory --owner berth /cache
USER berth
# On this address the server starts only with BERTH_API_KEY, or with --allow-anonymous.
ENV PATH=/opt/berth/bin:$PATH BERTH_HOST=0.0.0.0 XDG_CACHE_HOME=/cache
VOLUME /cache
EXPOSE 8000 8001
HEALTHCHECK --start-period=15m \
  CMD ["python", "-c", "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["berth"]
CMD ["serve", "HuggingFaceTB/SmolLM2-360M-Instruct"]
