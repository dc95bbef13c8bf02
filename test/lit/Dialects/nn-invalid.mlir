// RUN: gpipe-opt "%s" --split-input-file --verify-diagnostics

%x = nn.input data "x" : tensor<2x3xf32>
// expected-error @+1 {{cannot make shape [5] from [2, 3]}}
%y = nn.reshape %x : tensor<2x3xf32> -> tensor<5xf32>

// -----
%x = nn.input data "x" : tensor<2x3xf32>
// expected-error @+1 {{must name each axis once}}
%y = nn.transpose %x [1, 1] : tensor<2x3xf32> -> tensor<3x3xf32>

// -----
%x = nn.input data "x" : tensor<3xf32>
// expected-error @+1 {{must keep the rank}}
%y = nn.broadcast %x : tensor<3xf32> -> tensor<2x3xf32>

// -----
%x = nn.input data "x" : tensor<4xf32>
// expected-error @+1 {{cannot relate shapes [4] and [2]}}
%y = nn.reduce sum %x : tensor<4xf32> -> tensor<2xf32>

// -----
%x = nn.input data "x" : tensor<4xf32>
// expected-error @+1 {{reaches outside its input}}
%y = nn.slice %x starts [1] steps [-1] : tensor<4xf32> -> tensor<3xf32>

// -----
%x = nn.input data "x" : tensor<4xf32>
// expected-error @+1 {{must hold all of its input}}
%y = nn.pad %x before [2] : tensor<4xf32> -> tensor<5xf32>

// -----
%x = nn.input data "x" : tensor<4xf32>
// expected-error @+1 {{expects a result of shape [8], not [7]}}
%y = nn.concat %x, %x axis 0 : tensor<4xf32>, tensor<4xf32> -> tensor<7xf32>

// -----
%x = nn.input data "x" : tensor<4xf32>
%i = nn.input data "i" : tensor<2xi64>
// expected-error @+1 {{has axis 1 for a tensor of rank 1}}
%y = nn.gather %x[%i] axis 1 : tensor<4xf32>, tensor<2xi64> -> tensor<2xf32>

// -----
%x = nn.input data "x" : tensor<4xi64>
// expected-error @+1 {{cannot apply exp to 'i64'}}
%y = nn.unary exp %x : tensor<4xi64>

// -----
%x = nn.input data "x" : tensor<4xf32>
// expected-error @+1 {{cannot apply xor to 'f32'}}
%y = nn.binary xor %x, %x : tensor<4xf32>

// -----
%x = nn.input data "x" : tensor<2x3xf32>
// expected-error @+1 {{cannot multiply [2, 3] by [2, 3]}}
%y = nn.matmul %x, %x : tensor<2x3xf32>, tensor<2x3xf32> -> tensor<2x3xf32>

// -----
%x = nn.input data "x" : tensor<1x8x4xf32>
%w = nn.weight trained "w" : tensor<6x3x4xf32>
// expected-error @+1 {{expects an output of shape [1, 3, 6], not [1, 4, 6]}}
%y = nn.conv %x, %w <size [3] strides [2] dilations [1] padding [0]> groups 1
    : tensor<1x8x4xf32>, tensor<6x3x4xf32> -> tensor<1x4x6xf32>

// -----
%x = nn.input data "x" : tensor<1x8x4xf32>
// expected-error @+1 {{must keep the batch and the channels}}
%y = nn.pool max %x <size [2] strides [2] dilations [1] padding [0]>
    : tensor<1x8x4xf32> -> tensor<1x4x2xf32>

// -----
%x = nn.input data "x" : tensor<2x3xf32>
// expected-error @+1 {{expects a value for each row, of shape [2, 1], not [2]}}
%y, %scale = nn.normalize %x epsilon 0.1 : tensor<2x3xf32>, tensor<2xf32>

// -----
%x = nn.input data "x" : tensor<4xf32>
// expected-error @+1 {{is used before the update phase}}
%sum = nn.accumulate %x : tensor<4xf32>
nn.output "sum" %sum : tensor<4xf32>

// -----
%w = nn.weight frozen "w" : tensor<4xf32>
// expected-error @+1 {{can only change a weight that is not frozen}}
nn.descend %w along %w : tensor<4xf32>

// -----
nn.model @misspelt_phase micro_batch_size 1 {
  %x = nn.input data "x" : tensor<4xf32>
  // expected-error @+1 {{input_gradeint}}
  %y = nn.unary exp %x {nn.phase = "input_gradeint"} : tensor<4xf32>
}

// -----
nn.model @misspelt_name micro_batch_size 1 {
  %x = nn.input data "x" : tensor<4xf32>
  // expected-error @+1 {{nn.phaze}}
  %y = nn.unary exp %x {nn.phaze = "input_gradient"} : tensor<4xf32>
}

// -----
nn.model @undeclared micro_batch_size 1 {
  // expected-error @+1 {{batchaxis}}
  %x = nn.input data "x" {batchaxis = 0} : tensor<4xf32>
}

// -----
// expected-error @+1 {{nn.notes}}
module attributes {nn.notes = 3} {
}
