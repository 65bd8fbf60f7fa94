# From the top of the repository:
#   docker build -f deploy/Dockerfile -t distrag .
#   docker build -f deploy/Dockerfile -t distrag-cpu --build-arg SET=cpu .
# CUDA comes in Python wheels, and the container runtime lends the driver.
FROM python:3.12-slim-bookworm
ARG SET=gpu

# CPU kernels are compiled at run time. libdeflate reads zlib files faster than zlib does.
RUN apt-get update && apt-get install -y --no-install-recommends g++ libdeflate0 && rm -rf /var/lib/apt/lists/*

COPY requirements/${SET}.txt /opt/distrag/requirements.txt
RUN pip install --no-cache-dir -r /opt/distrag/requirements.txt
COPY pyproject.toml README.md LICENSE deploy/demo.py /opt/distrag/
COPY distrag /opt/distrag/distrag
RUN pip install --no-cache-dir --no-deps /opt/distrag && rm -r /opt/distrag/distrag

# Kubernetes can tell that a user is not root only from a number.
RUN useradd --create-home --uid 1000 distrag
USER 1000
WORKDIR /home/distrag
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
CMD ["distrag", "doctor"]
