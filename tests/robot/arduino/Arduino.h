// Just enough of an Arduino to run the firmware on this machine: see board.cpp.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

enum { A0 = 14, A1 = 15, INPUT_PULLUP = 2 };

uint32_t millis();
void pinMode(uint8_t pin, uint8_t mode);
int digitalRead(uint8_t pin);
int analogRead(uint8_t pin);
void analogWrite(uint8_t pin, int value);

struct SerialPort {
  void begin(long) {}
  int available();
  int read();
  void write(const uint8_t* bytes, size_t count);
};
extern SerialPort Serial;
