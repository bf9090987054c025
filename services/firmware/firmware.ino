// A home-made robot for `--robot serial`: two DC motors on an H-bridge, each with a potentiometer.
//
// Change this file to suit your machine. link.h speaks the protocol and keeps the time-out.

#include "link.h"

const uint8_t FORWARD_PINS[] = {5, 9}, BACKWARD_PINS[] = {6, 10}, ANGLE_PINS[] = {A0, A1};
const uint8_t TROUBLE_PIN = 2;  // the bridge pulls it low when it is too hot or draws too much

struct Machine {
  static const uint8_t ACTIONS = 2, SENSORS = 2;
  static const uint8_t CONTROL = VELOCITY;  // or POSITION, with the positions as the first sensors
  static const bool CAN_HOME = true;
  static const uint16_t TIME_OUT_MS = 250;

  float low(uint8_t) { return -1; }
  float high(uint8_t) { return 1; }

  float sense(uint8_t sensor) { return analogRead(ANGLE_PINS[sensor]) / 511.5f - 1; }

  // The value is within its range. Neither this nor any other method may wait.
  void drive(uint8_t motor, float value) {
    analogWrite(FORWARD_PINS[motor], value > 0 ? 255 * value : 0);
    analogWrite(BACKWARD_PINS[motor], value < 0 ? -255 * value : 0);
  }

  // Come to rest in the way that is safe here. A servo would hold its position.
  void halt() {
    for (uint8_t motor = 0; motor < ACTIONS; motor++) drive(motor, 0);
  }

  // Called once a period until it returns true.
  bool moveHome() {
    bool isHome = true;
    for (uint8_t motor = 0; motor < ACTIONS; motor++) {
      const float angle = sense(motor);
      const bool isNear = fabs(angle) < 0.05;
      drive(motor, isNear ? 0 : angle > 0 ? -0.4 : 0.4);
      isHome &= isNear;
    }
    return isHome;
  }

  // What is wrong, for the user to read, or nullptr.
  const char* trouble() { return digitalRead(TROUBLE_PIN) ? nullptr : "the motors are overloaded"; }
};

Machine machine;
Link<Machine> host(machine);

void setup() {
  pinMode(TROUBLE_PIN, INPUT_PULLUP);
  machine.halt();
  Serial.begin(115200);
}

void loop() { host.poll(); }
