// A robot in C++, with nothing of robolearn but robot.proto.
//
//   make && build/client tcp://127.0.0.1:7541 [EPISODES]
//
// It is a point on a line that earns more the nearer it is to zero.

#include <zmq.h>

#include <chrono>
#include <cmath>
#include <cstring>
#include <iostream>
#include <optional>
#include <random>
#include <stdexcept>
#include <thread>

#include "robot.pb.h"

namespace pb = robolearn::v1;
using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr auto PERIOD = 40ms, DEADLINE = 32ms;
constexpr float SECONDS = std::chrono::duration<float>(PERIOD).count();
constexpr uint64_t EPISODE_STEPS = 25;

pb::Tensor tensor(float value) {
  pb::Tensor tensor;
  tensor.set_dtype(pb::Tensor::DTYPE_FLOAT32);
  tensor.add_shape(1);
  tensor.set_data(&value, sizeof value);  // little-endian, like x86 and ARM
  return tensor;
}

class Server {
 public:
  Server(const char* endpoint, uint64_t session) : session_(session) {
    const int yes = 1, linger_ms = 500;
    zmq_setsockopt(socket_, ZMQ_IMMEDIATE, &yes, sizeof yes);
    zmq_setsockopt(socket_, ZMQ_LINGER, &linger_ms, sizeof linger_ms);
    if (zmq_connect(socket_, endpoint) != 0) throw std::runtime_error("That is not an endpoint");
  }

  ~Server() {
    pb::ToServer message;
    message.mutable_goodbye();
    send(message);
    zmq_close(socket_);
    zmq_ctx_term(context_);
  }

  // False until the first Welcome, and again once the server has restarted.
  bool knows_us() const { return knows_us_; }

  void greet(const pb::Spec& spec) {
    pb::ToServer message;
    message.mutable_hello()->set_protocol_version(1);
    message.mutable_hello()->set_name("C++ client");
    *message.mutable_hello()->mutable_spec() = spec;
    while (!knows_us_) {
      send(message);
      const auto again = Clock::now() + 200ms;
      while (!knows_us_ && receive(again)) continue;
    }
  }

  void send(const pb::Step& step) {
    pb::ToServer message;
    *message.mutable_step() = step;
    send(message);
  }

  std::optional<float> await_action(const pb::Step& step, Clock::time_point deadline) {
    while (const auto message = receive(deadline)) {
      const pb::Action& answer = message->action();
      const std::string& data = answer.action().data();
      if (answer.episode() == step.episode() && answer.index() == step.index() &&
          data.size() == sizeof(float)) {
        float value;
        std::memcpy(&value, data.data(), sizeof value);
        return value;
      }
    }
    return std::nullopt;
  }

 private:
  void send(pb::ToServer& message) {
    message.set_session(session_);
    const std::string bytes = message.SerializeAsString();
    zmq_send(socket_, bytes.data(), bytes.size(), ZMQ_DONTWAIT);  // lost if the server is away
  }

  // The next message, which is empty if it is not for us. Nothing once it is too late.
  std::optional<pb::ToRobot> receive(Clock::time_point deadline) {
    const auto left = std::chrono::duration_cast<std::chrono::milliseconds>(deadline - Clock::now());
    zmq_pollitem_t item{socket_, 0, ZMQ_POLLIN, 0};
    if (left < 0ms || zmq_poll(&item, 1, left.count()) < 1) return std::nullopt;
    zmq_msg_t frame;
    zmq_msg_init(&frame);
    zmq_msg_recv(&frame, socket_, 0);
    pb::ToRobot message;
    const bool is_sound = message.ParseFromArray(zmq_msg_data(&frame), zmq_msg_size(&frame));
    zmq_msg_close(&frame);
    if (!is_sound || message.session() != session_) return pb::ToRobot();

    const pb::Refusal& refusal = message.refusal();
    if (message.has_welcome()) {
      knows_us_ = true;
    } else if (refusal.code() == pb::Refusal::CODE_UNKNOWN_SESSION) {
      knows_us_ = false;
    } else if (message.has_refusal()) {
      throw std::runtime_error(refusal.cause() + ". " + refusal.remedy());
    }
    return message;
  }

  void* context_ = zmq_ctx_new();
  void* socket_ = zmq_socket(context_, ZMQ_DEALER);
  const uint64_t session_;
  bool knows_us_ = false;
};

pb::Spec make_spec() {
  pb::Space range;
  range.mutable_box()->add_low(-1);
  range.mutable_box()->add_high(1);
  pb::Spec spec;
  (*spec.mutable_observations())["x"] = *spec.mutable_action() = range;
  spec.set_period(std::chrono::duration<double>(PERIOD).count());
  spec.set_simulated(true);
  return spec;
}

void run_episode(Server& server, uint64_t episode, float x) {
  auto tick = Clock::now();
  pb::Step step;
  step.set_episode(episode);
  (*step.mutable_observation())["x"] = tensor(x);
  server.send(step);
  while (step.index() < EPISODE_STEPS && server.knows_us()) {
    const std::optional<float> answer = server.await_action(step, tick + DEADLINE);
    const float speed = answer.value_or(0);  // a real machine would check its limits here
    x += speed * SECONDS;
    tick = std::max(tick + PERIOD, Clock::now());  // after a stall, do not catch up
    std::this_thread::sleep_until(tick);

    step.set_index(step.index() + 1);
    (*step.mutable_observation())["x"] = tensor(x);
    *step.mutable_applied() = tensor(speed);
    step.set_source(answer ? pb::SOURCE_POLICY : pb::SOURCE_FALLBACK);
    step.set_reward(-std::abs(x));
    step.set_truncated(step.index() == EPISODE_STEPS);
    server.send(step);
  }
}

int main(int count, char** arguments) try {
  if (count < 2) throw std::runtime_error("Give the server's endpoint");
  const uint64_t episodes = count > 2 ? std::stoull(arguments[2]) : 100;
  std::mt19937_64 random(std::random_device{}());
  Server server(arguments[1], random() | 1);
  for (uint64_t episode = 1; episode <= episodes; episode++) {
    server.greet(make_spec());
    run_episode(server, episode, std::uniform_real_distribution<float>(-1, 1)(random));
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << ".\n";
  return 1;
}
