// The robot's end of the protocol in docs/robots/serial.md. It needs no changes for your machine.

#pragma once

#include <Arduino.h>

enum Control : uint8_t { VELOCITY, POSITION };

template <class Machine>
class Link {
  static_assert(Machine::ACTIONS <= 31 && Machine::SENSORS <= 63, "a packet holds 255 bytes");

 public:
  explicit Link(Machine& machine) : machine_(machine) {}

  // Call this all the time. It takes one byte at most, so that no flood delays the time-out.
  void poll() {
    const uint32_t now = millis();
    if (isMoving_ && now - movedAt_ > Machine::TIME_OUT_MS) halt();
    if (isArmed_ && (trouble_ = machine_.trouble())) disarm();
    if (!Serial.available()) return;
    if (now - heardAt_ > QUIET_MS) count_ = 0;
    heardAt_ = now;
    in_[count_++] = Serial.read();
    while (count_ && !scan()) memmove(in_, in_ + 1, --count_);
  }

 private:
  enum Code : uint8_t { DESCRIBE = 1, ARM, READ, APPLY, STOP, HOME, REPLY = 0x80, FAULT = 0xFF };
  enum Field : uint8_t { SIZE = 2, NUMBER, CODE, DATA };
  static const uint8_t VERSION = 1, OVERHEAD = 7, QUIET_MS = 20, ACTION_BYTES = 4 * Machine::ACTIONS;

  // Obey a packet if one is whole. Return false if the bytes cannot be the start of one.
  bool scan() {
    if (in_[0] != 'R' || (count_ > 1 && in_[1] != 'L')) return false;
    if (count_ <= SIZE) return true;
    if (in_[SIZE] > ACTION_BYTES) return false;
    const uint8_t end = DATA + in_[SIZE];
    if (count_ < end + 2) return true;
    if (crc(in_ + SIZE, end - SIZE) != (in_[end] | uint16_t(in_[end + 1]) << 8)) return false;
    obey(in_[CODE]);
    memmove(in_, in_ + end + 2, count_ -= end + 2);
    return true;
  }

  void obey(uint8_t code) {
    size_ = 0;
    if (code == DESCRIBE) {
      describe();
    } else if (code == READ) {
      for (uint8_t i = 0; i < Machine::SENSORS; i++) put(machine_.sense(i));
    } else if (code == STOP) {
      disarm();
    } else if (code == ARM) {
      if ((trouble_ = machine_.trouble())) return refuse(trouble_);
      isArmed_ = true;
    } else if (code != HOME && (code != APPLY || in_[SIZE] != ACTION_BYTES)) {
      return refuse("it does not know that request");
    } else if (!isArmed_) {
      return refuse(trouble_ ? trouble_ : "it is not armed, so it may have restarted");
    } else {
      isMoving_ = true;
      movedAt_ = millis();
      if (code == HOME) put(uint8_t(machine_.moveHome()));
      if (code == APPLY && !apply()) return refuse("an action is not a number");
    }
    send(code + REPLY);
  }

  void describe() {
    const uint8_t head[] = {VERSION, Machine::CONTROL, Machine::CAN_HOME, Machine::ACTIONS,
                            Machine::SENSORS};
    for (uint8_t value : head) put(value);
    put(uint16_t(Machine::TIME_OUT_MS));
    for (uint8_t i = 0; i < Machine::ACTIONS; i++) {
      put(machine_.low(i));
      put(machine_.high(i));
    }
  }

  bool apply() {
    float values[Machine::ACTIONS];
    memcpy(values, in_ + DATA, sizeof values);
    for (float value : values) {
      if (isnan(value)) return false;
    }
    for (uint8_t i = 0; i < Machine::ACTIONS; i++) {
      const float value = fmin(fmax(values[i], machine_.low(i)), machine_.high(i));
      machine_.drive(i, value);
      put(value);
    }
    return true;
  }

  void halt() {
    machine_.halt();
    isMoving_ = false;
  }

  void disarm() {
    halt();
    isArmed_ = false;
  }

  void refuse(const char* text) {
    disarm();
    while (*text && size_ < 255) put(*text++);
    send(FAULT);
  }

  template <class Value>
  void put(Value value) {  // every Arduino is little-endian
    memcpy(out_ + DATA + size_, &value, sizeof value);
    size_ += sizeof value;
  }

  void send(uint8_t code) {
    out_[SIZE] = size_;
    out_[NUMBER] = in_[NUMBER];
    out_[CODE] = code;
    put(crc(out_ + SIZE, DATA - SIZE + size_));
    Serial.write(out_, DATA + size_);
  }

  static uint16_t crc(const uint8_t* bytes, uint16_t count) {
    uint16_t sum = 0xFFFF;
    while (count--) {
      sum ^= uint16_t(*bytes++) << 8;
      for (uint8_t bit = 0; bit < 8; bit++) sum = sum << 1 ^ (sum & 0x8000 ? 0x1021 : 0);
    }
    return sum;
  }

  Machine& machine_;
  const char* trouble_ = nullptr;
  bool isArmed_ = false, isMoving_ = false;
  uint32_t movedAt_ = 0, heardAt_ = 0;
  uint8_t in_[OVERHEAD + ACTION_BYTES], count_ = 0;
  uint8_t out_[OVERHEAD + 255] = {'R', 'L'};
  uint16_t size_ = 0;
};
