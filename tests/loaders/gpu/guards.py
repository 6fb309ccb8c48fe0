"""Switches off each of the guards, to show that the tests would notice."""

from ebbtide.cuda import driver, pinner


def without_pins():
    """The keeper is told to forget each block as soon as it has been registered."""
    register = pinner.Pinner._register

    def register_and_release(self, *arguments):
        registration = register(self, *arguments)
        registration.pin.release()
        return registration

    pinner.Pinner._register = register_and_release
    pinner.Pinner._unregister_unused = lambda *_: None


def without_fences():
    """An object is let go of as soon as its view has been dropped."""
    driver.Driver.fence = lambda _: []
