// The firmware's serial port is standard input. Its pins are 16 numbers in a file that the test
// maps too, and its motors turn its potentiometers.
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>

#include "firmware.ino"

static volatile double* pins;
static const auto started = std::chrono::steady_clock::now();
SerialPort Serial;

uint32_t millis() {  // it wraps within the first second, as it otherwise would after 49 days
  return (std::chrono::steady_clock::now() - started) / std::chrono::milliseconds(1) - 500;
}
void pinMode(uint8_t pin, uint8_t) { pins[pin] = 1; }
int digitalRead(uint8_t pin) { return pins[pin]; }
int analogRead(uint8_t pin) { return pins[pin]; }
void analogWrite(uint8_t pin, int value) { pins[pin] = value; }

int SerialPort::available() {
  pollfd port{0, POLLIN, 0};
  return poll(&port, 1, 1) > 0;
}
int SerialPort::read() {
  uint8_t byte;
  if (::read(0, &byte, 1) != 1) exit(0);
  return byte;
}
void SerialPort::write(const uint8_t* bytes, size_t count) {
  if (::write(0, bytes, count) < 0) exit(0);
}

int main(int, char** arguments) {
  const int file = open(arguments[1], O_RDWR);
  pins = static_cast<double*>(mmap(0, 16 * 8, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
  setup();
  for (uint32_t then = millis(), now;; then = now) {
    loop();
    now = millis();
    for (int motor = 0; motor < 2; motor++) {
      const double drive = pins[FORWARD_PINS[motor]] - pins[BACKWARD_PINS[motor]];
      pins[ANGLE_PINS[motor]] = pins[ANGLE_PINS[motor]] + drive * (now - then) / 500;
    }
  }
}
