"""Jobs for the tests' workers. A spawned worker can import them without torch."""

import pickle
import select
import time


def echo(channel, argument):
    channel.send(pickle.dumps(argument))
    while True:
        channel.send(bytes(channel.receive()))


def busy(channel, _):
    channel.send(pickle.dumps("busy"))
    time.sleep(600)


def call(channel, function):
    echo(channel, function())


def reply(worker):
    """The worker's next message, unpickled."""
    while not (messages := worker.channel.receive()):
        assert not worker.channel.closed_by_peer, worker.exit_report()
        assert select.select([worker.channel.socket], [], [], 100)[0]
    [message] = messages
    return pickle.loads(message)


def answers(worker):
    worker.channel.send(pickle.dumps("ping"))
    return reply(worker) == "ping"
