# On Debian or Ubuntu: apt install g++ make libzmq3-dev libprotobuf-dev protobuf-compiler
PROTO ?= ../../proto/robolearn/wire/v1/robot.proto
BUILD ?= build

$(BUILD)/client: client.cpp $(PROTO)
	mkdir -p $(BUILD)
	protoc -I$(dir $(PROTO)) --cpp_out=$(BUILD) $(PROTO)
	$(CXX) -std=c++17 -Wall -I$(BUILD) client.cpp $(BUILD)/robot.pb.cc -lzmq -lprotobuf -o $@
