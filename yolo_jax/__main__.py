from yolo_jax.cli import start

start()
