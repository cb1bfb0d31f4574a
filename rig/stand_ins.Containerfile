# Images that stand in for those which the Dockerfile and the Compose files name. See rig/containers.py.
# The context is the folder of scripts/install-compose-tools.sh.

FROM scratch AS debian
COPY debian /
ENV PATH=/usr/local/bin:/usr/bin:/usr/sbin

FROM debian AS python
COPY wheels /wheels
ENV PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels

# Redis's own image is built with protected mode off.
FROM debian AS redis
ENTRYPOINT ["sh", "-c", "exec \"$@\" --protected-mode no", "sh"]

# Like llama.cpp's own image, it runs as root and has the server as its entry point.
FROM debian AS llama
COPY --from=engine bin/llama-server /app/
COPY --from=engine lib /app/lib
ENV LD_LIBRARY_PATH=/app/lib LLAMA_ARG_THREADS=1
ENTRYPOINT ["/app/llama-server"]

# A machine with two GPUs, whose `vllm` is a llama-server that names its model after its GPU.
FROM llama AS vllm
COPY --chmod=755 <<'SCRIPT' /usr/local/bin/nvidia-smi
#!/bin/sh
seq 0 1
SCRIPT
COPY --chmod=755 <<'SCRIPT' /usr/local/bin/vllm
#!/bin/sh
exec /app/llama-server --model "$2/hybrid.gguf" --alias "gpu-$CUDA_VISIBLE_DEVICES" -c 4096 --host 0.0.0.0 --port 8000
SCRIPT
